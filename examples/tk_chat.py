"""A chat window that stays responsive: python examples/tk_chat.py [MODEL]

Only the worker thread waits for the model, and only the main thread touches Tk. They talk through queues.
"""

import queue
import sys
import threading
import tkinter as tk
from tkinter import scrolledtext, ttk

from localspec import CancelledError, LocalSpecError, Runner


class Worker(threading.Thread):
    """Loads the model and answers each question. All that it has to say goes into `events`."""

    def __init__(self, model, options):
        super().__init__()
        self.questions, self.events = queue.Queue(), queue.Queue()
        self._model, self._options = model, options
        self._stream = None
        self._stopped = self._leaving = False

    def ask(self, question):
        self._stopped = False
        self.questions.put(question)

    def stop(self):
        self._stopped = True
        if stream := self._stream:
            stream.close()  # safe from any thread

    def leave(self):
        self._leaving = True
        self.stop()
        self.questions.put(None)

    def run(self):
        try:
            with Runner(self._model, progress=self._progress) as runner:
                history = []
                self.events.put(("ready", "Ready"))
                while (question := self.questions.get()) is not None:
                    history = self._answer(runner, history, question)
        except LocalSpecError as error:
            self.events.put(("status", str(error)))

    def _progress(self, what, done, total):
        if self._leaving and what != "prefill":
            raise CancelledError("The window was closed.")  # ends a download or a load
        self.events.put(("status", f"{what}: {done / total:.0%}" if total else what))

    def _answer(self, runner, history, question):
        messages, reply, status = [*history, {"role": "user", "content": question}], "", "Ready"
        try:
            messages = runner.fit(messages, **self._options)  # forgets the oldest turns if it must
            self._stream = runner.stream(messages, **self._options)
            if self._stopped:  # before there was a stream to close
                self._stream.close()
            for chunk in self._stream:
                reply += chunk.text
                self.events.put(("reasoning", chunk.reasoning))
                self.events.put(("text", chunk.text))
        except CancelledError:
            status = "Stopped"
        except LocalSpecError as error:
            self.events.put(("ready", str(error)))
            return history
        self.events.put(("ready", status))
        return [*messages, {"role": "assistant", "content": reply}]


class Chat(tk.Tk):
    def __init__(self, model=None, **options):
        super().__init__()
        self.title("localspec")
        self.status = ttk.Label(self, text="Loading", wraplength=600)
        self.log = scrolledtext.ScrolledText(self, wrap="word", state="disabled")
        self.log.tag_configure("question", foreground="blue")
        self.log.tag_configure("reasoning", foreground="grey")
        self.entry = ttk.Entry(self)
        self.worker = Worker(model, options)
        self.send = ttk.Button(self, text="Send", command=self._send, state="disabled")
        self.stop = ttk.Button(self, text="Stop", command=self.worker.stop, state="disabled")
        self.status.pack(side="bottom", fill="x")
        self.log.pack(fill="both", expand=True)
        self.entry.pack(side="left", fill="x", expand=True)
        self.send.pack(side="left")
        self.stop.pack(side="left")
        self.entry.bind("<Return>", lambda _: self.send.invoke())
        self.entry.focus()
        self.worker.start()
        self._poll()

    def destroy(self):
        self.after_cancel(self._timer)
        self.worker.leave()
        super().destroy()

    def _send(self):
        if question := self.entry.get().strip():
            self.entry.delete(0, "end")
            self._write(f"\n\n{question}\n\n", "question")
            self._set_busy(True)
            self.worker.ask(question)

    def _poll(self):
        for _ in range(self.worker.events.qsize()):  # only what is there now, so that Tk gets its turn
            kind, text = self.worker.events.get()
            if kind in ("status", "ready"):
                self.status["text"] = text
            elif text:
                self._write(text, kind)
            if kind == "ready":
                self._set_busy(False)
        self._timer = self.after(20, self._poll)

    def _set_busy(self, busy):
        self.send["state"], self.stop["state"] = ("disabled", "normal") if busy else ("normal", "disabled")

    def _write(self, text, tag):
        self.log["state"] = "normal"
        self.log.insert("end", text, tag)
        self.log["state"] = "disabled"
        self.log.see("end")


if __name__ == "__main__":
    window = Chat(sys.argv[1] if len(sys.argv) > 1 else None)
    try:
        window.mainloop()
    finally:
        window.worker.leave()  # also after Ctrl-C
