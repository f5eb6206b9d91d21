#![no_main]

libfuzzer_sys::fuzz_target!(|frames: &[u8]| gpulane_remote_server::feed_calls(frames));
