import sys

from fleethealth.cli import main

sys.exit(main())
