def show(*words):
    print("RESULT", *words)
