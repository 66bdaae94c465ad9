"""Where a tensor's data comes from, and how it shares memory with other tensors and with other libraries."""
