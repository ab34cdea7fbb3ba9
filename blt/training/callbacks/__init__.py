"""What happens between steps: one Lightning callback for each job."""
