"""What is expected of OpInfo entries and of the peers' ops, and the page that lists it."""
