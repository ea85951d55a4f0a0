site_name: Setpoint
site_dir: build/site
hooks: [scripts/docs_site.py]
theme: {name: readthedocs, highlightjs: false}
markdown_extensions: [tables, fenced_code, {toc: {permalink: true}}]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - planning.md
      - attach.md
      - operations.md
      - vllm.md
      - probes.md
      - load-tests.md
      - fleet.md
      - usage.md
      - autoscaling.md
      - gateway.md
      - rollouts.md
      - gitops.md
      - monitoring.md
      - requests.md
      - troubleshooting.md
      - runbook.md
  - Concepts:
      - concepts.md
      - tuning.md
      - security.md
      - glossary.md
  - Reference:
      - resource.md
      - fields.md
      - api.md
      - metrics.md
      - traces.md
      - engine.md
      - models.md
      - gpu.md
      - agents.md
      - speculation.md
      - serve-flags.md
      - benchmarks.md
      - architecture.md
      - changelog.md
