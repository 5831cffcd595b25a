"""Records, their encodings, topics, settings and inventory: what every other part agrees on."""
