"""What `bench` and `replay` both need in order to run as the ranks of a job."""
