from pgflowq import App

app = App()


@app.task(retention=0)
def double(number: int) -> int:
    return 2 * number
