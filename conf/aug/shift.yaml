# Shifts of one pixel and no flips, for digits.
padding: 1
flip: false
