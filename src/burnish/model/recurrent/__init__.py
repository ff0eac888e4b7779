"""Recurrent and convolutional layers on prefix trees. A mixer is a module that mixes tokens without attention."""
