"""From verdicts to repairs: the controller and its actuators."""
