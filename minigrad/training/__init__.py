"""Training the reference transformer on a text, behind `minigrad train`. The command line is the public face."""
