"""What the commands share: jobs, saved state, estimates, and the steps of a release."""
