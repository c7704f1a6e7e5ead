"""How a case is checked and timed. Nothing here knows of any particular suite."""
