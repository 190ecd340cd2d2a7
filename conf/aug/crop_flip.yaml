# Per image: zero padding, a random crop back to size, and a horizontal flip.
padding: 4
flip: true
