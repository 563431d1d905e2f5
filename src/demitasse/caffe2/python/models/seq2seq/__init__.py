"""Translation by an encoder and a decoder of LSTMs."""
