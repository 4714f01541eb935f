"""One decoder, and the families and flavors that configure it."""
