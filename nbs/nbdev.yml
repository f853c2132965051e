project:
  output-dir: _docs

website:
  title: "ftnb"
  site-url: "/"
  description: "Fine-tune language models from a notebook cell or the command line, on a free GPU or many"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
