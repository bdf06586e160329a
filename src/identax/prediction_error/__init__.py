"""Maximum-likelihood fits of a linear plant with a disturbance, for a given structure."""
