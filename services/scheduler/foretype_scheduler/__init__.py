"""The scheduler: order, microbatches and the choice of workers."""
