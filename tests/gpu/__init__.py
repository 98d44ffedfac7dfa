"""What only a real GPU can prove. With `--target cpu` the same bodies run as a rehearsal."""
