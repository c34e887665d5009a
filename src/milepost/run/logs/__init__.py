"""What a run keeps for people: events and attempts. No decision reads them."""
