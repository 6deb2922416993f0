"""The pure steps, where their arrays live, and the loop that runs them."""
