project:
  output-dir: _docs

website:
  title: "ftnb"
  description: "Fine-tune language models from a notebook cell or the command line, on a free GPU or many"
