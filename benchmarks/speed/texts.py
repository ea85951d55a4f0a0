"""Real prompts, since what a draft gains depends on the text."""

# The Gettysburg Address, which is in the public domain, with five misspellings put in.
_SPEECH = """\
Four score and seven years ago our fathers brougt forth on this continent, a new nation, concieved in \
Liberty, and dedicated to the proposition that all men are created equal. Now we are engaged in a great \
civil war, testing wether that nation, or any nation so conceived and so dedicated, can long endure. We are \
met on a great battle-field of that war. We have come to dedicate a portion of that feild, as a final \
resting place for those who here gave thier lives that that nation might live."""

_CODE = """\
def summarise(rows):
    totals = {}
    for row in rows:
        if row["status"] != "paid":
            continue
        name = row["customer"].strip().lower()
        totals[name] = totals.get(name, 0) + row["amount"]
    ranked = sorted(totals.items(), key=lambda item: -item[1])
    return ranked[:10]"""

_LOG = """\
09:14:02 INFO started worker 3 on port 8081
09:14:07 ERROR could not open /var/lib/app/index.db: permission denied
09:14:09 INFO retrying in 5 seconds
09:14:14 ERROR connection to the database at db.internal timed out after 30 seconds
09:15:01 INFO served 120 requests
09:15:40 ERROR the upload of report-march.pdf exceeds the limit of 20 MB"""

QUOTING = [
    f"Correct the spelling in this text, and change nothing else. Reply with the text only.\n\n{_SPEECH}",
    f"Rename the variable `totals` to `spent` in this function. Reply with the code only.\n\n{_CODE}",
    f"Copy out the lines of this log that have ERROR in them, exactly as they are.\n\n{_LOG}",
]

CHAT = [
    "Why is the sky blue?",
    "I have a job interview tomorrow and I'm nervous. What should I do tonight?",
    "Write a short email to my landlord about a leaking tap.",
    "What is the difference between a list and a tuple in Python?",
]
