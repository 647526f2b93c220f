"""Names, numbers and untrusted text, as a person reads them."""
