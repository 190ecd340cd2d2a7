padding: 0
flip: false
