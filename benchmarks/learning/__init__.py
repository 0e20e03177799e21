"""Does the meter on the gradients say the right thing, and does the steering find the rate?"""
