# Each image is padded with zeros, randomly cropped to its original size, and randomly flipped.
padding: 4
flip: true
