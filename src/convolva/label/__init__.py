"""Labelling a folder of images in a browser, while a classifier learns from the answers.

running.py    the whole command                    app.py        the routes, and who may use them
pile.py       the images, and any labels given     labeller.py   one action after another, and what the page shows
features.py   a vector for each image, cached      suggester.py  the classifier, and the images to ask about
sheet.py      the CSV file                         journal.py    the state, saved at each step, and undo
                                                   actions.py    what each action does to that state
"""

from convolva.label.running import run

__all__ = ["run"]
