"""The checks, a file for each kind. They read the schedule's columns whole, and loop only over what is wrong."""
