"""What each script does. They are thin: `cm/api.py` calls the same functions."""
