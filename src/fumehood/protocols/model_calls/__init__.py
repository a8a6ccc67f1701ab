"""What a call to a model API asks its provider to do, besides answering. No I/O."""
