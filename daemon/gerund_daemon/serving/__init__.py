"""One model's queue, its batches and the channel to its worker; the byte budget."""
