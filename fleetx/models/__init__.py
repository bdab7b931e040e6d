"""Model definitions. One definition serves every parallel layout."""
