"""Labelling a folder of images in a browser, while a classifier learns from the answers.

running.py    the whole command
app.py        the routes, and who may use them
labeller.py   one action after another, and what the page shows
actions.py    what each action does to the state
suggester.py  the classifier, and the images to ask about
features.py   a vector for each image, computed behind the page and cached
journal.py    the state, saved at each step, and undo
sheet.py      the CSV file
pile.py       the images, and the labels that came with them
"""

from convolva.label.running import run

__all__ = ["run"]
