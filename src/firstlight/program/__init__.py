"""A compiled program as plain records: what capture gives and the runtime takes."""
