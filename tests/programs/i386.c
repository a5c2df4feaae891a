/* A 32-bit program with no C library: it opens a file, and connects through socketcall. */

static int call(int number, const void *first, const void *second, int third) {
    int result;
    __asm__ volatile("int $0x80" : "=a"(result) : "a"(number), "b"(first), "c"(second), "d"(third) : "memory");
    return result;
}

void _start(void) {
    static const char address[16] = {2, 0, 0, 9, 127, 0, 0, 1};
    int datagram_socket[] = {2, 2, 0};
    call(5, "made", (void *)0101, 0600);
    int connection[] = {call(102, (void *)1, datagram_socket, 0), (int)address, sizeof address};
    call(102, (void *)3, connection, 0);
    call(1, (void *)7, 0, 0);
}
