"""Each job from start to finish, as the command line and Python both run it."""
