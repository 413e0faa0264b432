"""RNN, GRU and LSTM, with the loop over time inside the kernel."""
