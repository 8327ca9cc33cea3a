"""What the transport and the result backend have in common. Flows use none of it."""
