"""What the guard adds to the loss: ratio levels, the KL term and its β, sampler correction, and step rewards."""
