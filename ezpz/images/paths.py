"""Which paths an image has, so that no bind covers them."""
