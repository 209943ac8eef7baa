project:
  type: website
  output-dir: _docs

format:
  html:
    theme: default
    toc: true
    code-overflow: wrap
    header-includes: "<style>.cell-output td:last-child { white-space: nowrap }</style>"
    grid: { body-width: 1100px, margin-width: 200px, sidebar-width: 260px }
    html-math-method: mathml # which browsers draw without fetching a script

filters: [readme_links.lua, no_signatures.lua]

website:
  title: uda_nb
  navbar:
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - { section: Learn, contents: 1_learn/*.ipynb }
      - { section: Experiments, contents: 2_experiments/*.ipynb }
      - { section: Guide, contents: 3_guide/*.ipynb }
      - section: Library
        contents:
          - { section: Core, contents: 4_library/01_core/*.ipynb }
          - { section: Data, contents: 4_library/02_data/*.ipynb }
          - { section: Models, contents: 4_library/03_models/*.ipynb }
          - { section: Training, contents: 4_library/04_training/*.ipynb }
          - { section: Methods, contents: 4_library/05_methods/*.ipynb }
          - { section: Storage, contents: 4_library/06_storage/*.ipynb }
          - { section: Annotation, contents: 4_library/07_annotation/*.ipynb }
          - { section: Reporting, contents: 4_library/08_reporting/*.ipynb }
          - { section: Pipeline, contents: 4_library/09_pipeline/*.ipynb }
          - { section: Speed, contents: 4_library/10_speed/*.ipynb }
          - { section: App, contents: 4_library/11_app/*.ipynb }
