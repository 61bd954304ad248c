#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| toolcell_fuzz::remote::channel(data));
