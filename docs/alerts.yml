# Prometheus rules for nlt serve, as a starting point. Each waits for enough messages to mean something.
groups:
  - name: nlt
    rules:
      - record: nlt:messages:6h
        expr: sum by (job, via) (increase(nlt_drift_messages_total[6h])) > 200
      - record: nlt:tool_share:6h
        expr: >
          sum by (job, via, tool) (increase(nlt_drift_tool_messages_total[6h]))
          / on (job, via) group_left nlt:messages:6h
      - record: nlt:expected_tool_share
        expr: max by (job, via, tool) (nlt_drift_expected_tool_share)
      - alert: NltToolShareMoved  # Read that tool's recent rows, and compile with them.
        expr: abs(nlt:tool_share:6h - nlt:expected_tool_share) > 0.02 + nlt:expected_tool_share / 2
        for: 1h
      - alert: NltDoubtfulMessages  # Run nlt review on the log.
        expr: >
          sum by (job, via) (increase(nlt_drift_doubtful_messages_total[6h])) / nlt:messages:6h
          > max by (job, via) (nlt_drift_expected_doubtful_share) + 0.1
        for: 1h
      - alert: NltUnlikeMessages  # Users ask about something new. Add rows for it.
        expr: >
          sum by (job, via) (increase(nlt_drift_unlike_messages_total[6h])) / nlt:messages:6h
          > 3 * max by (job, via) (nlt_drift_expected_unlike_share)
        for: 1h
      - alert: NltUnknownTool  # A tool was added or renamed. Run nlt sync, and compile.
        expr: sum by (job, via, tool) (increase(nlt_drift_unknown_tool_messages_total[1h])) > 0
      - alert: NltReloadFailed
        expr: nlt_reload_failed == 1
        for: 5m
