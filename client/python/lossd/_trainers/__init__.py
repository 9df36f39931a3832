"""What `lossd.hf`, `lossd.trl` and `lossd.verl` share."""
