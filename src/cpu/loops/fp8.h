/* FP8 as fp16, for the files that define a vector and can widen that. */
typedef uint16_t fp16_values __attribute__((vector_size(sizeof(vector))));

/* Takes bytes extended by their signs, and gives 2^-8 times their values, subnormal ones too. The
 * sign's copy lands on the exponent's top bit. That must be 0 but in a NaN, whose magnitude alone
 * carries into it. */
static inline fp16_values fp8_to_f16(fp16_values bytes) {
    const fp16_values moved = bytes << 7;
    return moved ^ ((moved + 0x80) & 0x4000);
}
