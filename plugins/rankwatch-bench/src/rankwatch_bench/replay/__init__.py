"""`rankwatch replay`: the communication of a recorded job, checked and run again."""
