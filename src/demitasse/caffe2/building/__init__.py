"""What builds nets: references, operators, gradients and plans."""
