"""How the controller acts on the world."""
