"""The broker: a confined process for each sandbox. It holds the secrets, decides calls and dials out."""
