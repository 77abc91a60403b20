"""The routes for workers, and the autoscaler that borrows them."""
