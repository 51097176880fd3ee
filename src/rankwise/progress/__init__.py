"""How far the training loop has come: the rules for epochs, and the progress of each iteration."""
